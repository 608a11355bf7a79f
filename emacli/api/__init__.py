"""What `import emacli` offers: one function per command."""
