"""`fewfed report`: one HTML page, with its charts drawn in SVG, that needs no script and no network."""
