"""Takes the command lines of Composable Kernel's (CK's) attention runner, and answers alike."""
