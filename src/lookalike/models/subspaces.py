from lookalike.inference.subspaces import Subspaces as Subspaces
