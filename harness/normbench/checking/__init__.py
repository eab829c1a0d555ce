"""Takes backends through the corpus, and explains their failures."""
