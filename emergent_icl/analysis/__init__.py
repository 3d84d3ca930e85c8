"""Reading runs back: prediction, mechanism, figures and reports."""
