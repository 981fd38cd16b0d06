"""The device: its store, its learning, its worker and the ClientApp. Private: any release may change it."""
