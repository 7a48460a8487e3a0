"""The commands, with one package per command family. A command takes its options and returns `Results`."""
