"""What `doctor` looks at in an install, and what it concludes."""
