"""A module for each format. `opening` lists them."""
