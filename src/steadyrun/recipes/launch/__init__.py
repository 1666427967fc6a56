"""From a recipe's name and someone's settings to a `Run`."""
