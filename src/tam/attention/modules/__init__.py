"""The parameters: fusion, gate, calibration, and the layer that holds them."""
