"""fewfed"""
