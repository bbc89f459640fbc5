"""The simulator beside what real servers did: compare, validate and calibrate."""
