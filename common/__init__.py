"""What the server and the devices share. Private: any release may change it."""
