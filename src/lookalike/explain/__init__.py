"""Why two images match, in numbers that add up."""
