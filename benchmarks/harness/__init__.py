"""The parts that zoo.py and any_size.py share."""
