"""What is chosen on held-out rows: C, the calibration and the threshold."""
