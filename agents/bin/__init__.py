"""The binaries: thin absl mains over `experiment`, and the only place where flags are defined."""
