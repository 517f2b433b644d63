"""From datasets, image files and Python objects to uint8 arrays by class."""
