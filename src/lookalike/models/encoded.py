from lookalike.inference.encoded import Encoded as Encoded
from lookalike.inference.encoded import Parts as Parts
