def cost(bench): pass
