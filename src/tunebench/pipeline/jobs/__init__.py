"""What the rules that hold a device share."""
