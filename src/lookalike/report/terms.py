"""What each metric means, in the words that stand under its table. A kind of label may replace some of them."""

TERMS = {
    "accuracy": "Accuracy: how often the likeliest class is the true one.",
    "balanced_accuracy": "Balanced accuracy: the mean of each class's sensitivity, so that a rare class counts as much "
    "as a common one.",
    "auroc": "Macro AUROC: how often an image of a class gets a higher probability for it than another image does, "
    "as the mean over the classes. Chance is 50.",
    "calibration_error": "Calibration error: how far the likeliest class's probability lies, on average, from how "
    "often it is right.",
    "differential_coverage": "Differential: the classes that cannot be ruled out. It is meant to hold the true one "
    "90% of the time, for each class.",
    "unfamiliar_share": "Unfamiliar: unlike the training images, as about 1% of ordinary ones are. Such an image gets "
    "no answer. That counts as wrong and as negative for every class, and rules no class out.",
    "sensitivity": "Sensitivity: of the class's images, those that were given it.",
    "specificity": "Specificity: of all other images, those that were not.",
    "positive_predictive_value": "PPV: of the images that were given the class, those that have it.",
    "negative_predictive_value": "NPV: of those that were not, those that do not have it. Both predictive values hold "
    "only where the classes are as common as here.",
    "class_auroc": "AUROC: how often an image of the class gets a higher probability for it than another image does.",
    "coverage": "In the differential: of the class's images, those for which it was not ruled out.",
    "kappa": "Quadratic kappa: how well the expected grade, rounded, agrees with the true one. A miss by two grades "
    "counts four times as much as one by one. Chance is 0.",
    "mean_error": "Mean error: by how many grades it is off, on average.",
    "ndcg_at_10": "nDCG@10: how relevant the nearest ten are, against the best ten that there are. "
    "Nearer ones count more.",
    "recall_at_1": "R@1, R@2, R@4, R@10: how often an image of the query's class is among the nearest 1, 2, 4 or 10.",
    "balanced_recall_at_1": "Balanced R@1: the mean of each class's R@1.",
    "map_at_r": "MAP@R: how completely the query's classmates fill the top of the ranking.",
    "paper_map": "Papers' mAP: their form of MAP@R. It counts the query among its class, so it cannot quite reach 100.",
    "same_group_recall_at_1": "Own group first: how often another picture of the same patient or lesion is the "
    "nearest, where there is one. It shows whether neighbours look alike.",
    "nmi": "NMI, F1: how well clusters of similar images, found without the labels, agree with the classes.",
    "untrained": "Untrained backbone: the network that training started from.",
    "own_group_allowed": "The inflated column is shown only because papers often report it.",
}
