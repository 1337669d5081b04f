"""What runs an operation on a device."""
