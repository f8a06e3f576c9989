"""Any other decoder: transformers' own model, with our layers in place of its products, norms and
attention.
"""
