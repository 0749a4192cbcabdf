"""Converting any module that calls torch's `scaled_dot_product_attention`."""
