"""What goes in: files and simulations, turned into frames and labels."""
