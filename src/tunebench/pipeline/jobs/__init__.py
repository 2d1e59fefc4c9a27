"""What the steps that hold a device share."""
