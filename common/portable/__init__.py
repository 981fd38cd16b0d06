"""What prediction needs. It imports nothing else of fewfed, since an exported model carries a copy."""
