"""From two point clouds to the rigid transform between them."""
