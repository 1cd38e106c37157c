"""The loader and its views. Only here is Keras imported."""
