"""From a declared graph to built plans, for a target and a back end."""
