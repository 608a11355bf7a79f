"""What the commands share: plan, stream and report."""
