"""What was found: as JSON, against the targets, as Markdown and as a chart."""
