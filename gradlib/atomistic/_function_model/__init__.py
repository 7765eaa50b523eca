"""A user's function of one atom's neighbours, as a model of the engine."""
