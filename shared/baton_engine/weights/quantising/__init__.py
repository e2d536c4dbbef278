"""`--quantization`: integer weights made while loading, with no calibration data."""
