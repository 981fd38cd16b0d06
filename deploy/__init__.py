"""The command line, the engines and the emulated split. Private: any release may change it."""
