"""`facetrec serve`: an embedded server that implements TF Serving's protocol, or TF Serving itself."""
