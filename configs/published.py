"""The results of Chan et al. 2022, read from the figures of its final version.

Values are listed by their point's label in sweeps.py, and then by the evaluator that matches the
authors' test. Where the paper says 1,600 classes, its runs had 1,613.
"""

Values = dict[str, dict[str, float]]

SOURCE = (
    "Chan et al. 2022 (final version), read from its figures at step 500,000, for its full-size "
    "model and data. Allow 0.1 either way."
)

BURSTINESS: Values = {
    "0": {"icl_published": 0.50, "iwl": 0.92},
    "0.5": {"icl_published": 0.54, "iwl": 0.79},
    "0.9": {"icl_published": 0.68, "iwl": 0.25},
    "1": {"icl_published": 0.77, "iwl": 0.00},
}
CLASSES: Values = {
    "100": {"icl_published": 0.50, "iwl": 0.99},
    "1,613": {"icl_published": 0.67, "iwl": 0.26},
    "12,800": {"icl_published": 0.93, "iwl": 0.00},
}
# Both figures show the paper's own config. By step: the peak of in-context accuracy, and the end.
PAPER_CONFIG = {
    "Figure 2": {40_000: {"icl_published": 0.74}, 500_000: BURSTINESS["0.9"]},
    "Figure 3": {60_000: {"icl_published": 0.78}, 500_000: CLASSES["1,613"]},
}
POLYSEMY: Values = {
    "1": {"icl_published": 0.75},
    "2": {"icl_published": 0.87},
    "5": {"icl_published": 0.88},
    "10": {"icl_published": 0.88},
}
# By p_bursty, (icl, iwl) for one exemplar with noise 0, 0.1 and 0.5, and then for all 20.
VARIATION = {
    0.5: ((0.50, 1.0), (0.50, 1.0), (0.50, 0.99), (0.55, 0.78)),
    0.9: ((0.50, 1.0), (0.50, 1.0), (0.66, 0.94), (0.66, 0.27)),
    1.0: ((0.50, 0.98), (0.88, 0.05), (0.93, 0.00), (0.77, 0.00)),
}
VARIATION_SOURCE = f"{SOURCE} Its noise is 0.1 and 0.5, which is 0.02 and 0.1 at 21×21."
ZIPF: Values = {
    "0": {"icl_published": 0.73, "iwl_top10": 0.04, "iwl_rare": 0.00},
    "0.5": {"icl_published": 0.84, "iwl_top10": 0.13, "iwl_rare": 0.00},
    "1": {"icl_published": 0.88, "iwl_top10": 0.94, "iwl_rare": 0.01},
    "1.5": {"icl_published": 0.50, "iwl_top10": 1.00, "iwl_rare": 0.00},
    "2": {"icl_published": 0.50, "iwl_top10": 0.99, "iwl_rare": 0.00},
    "3": {"icl_published": 0.50, "iwl_top10": 0.74, "iwl_rare": 0.00},
}
ZIPF_SOURCE = f"{SOURCE} Figure 6 gives means over steps 400,000 to 500,000."
ARCHITECTURE = {"transformer": 0.85, "lstm": 0.58, "rnn": 0.58}
ARCHITECTURE_SOURCE = (
    "Chan et al. 2022 (final version), read from Figure 7. These are peaks within 500,000 steps "
    "of the full-size model, at either depth: that of the best transformer, and the level that no "
    "recurrent run passes."
)
