"""Writes the GPU benchmark's results as a table for the manual."""

from lookalike.storage.atomic import write_text


def write_table(path, conditions, done, left):
    """Returns its text."""
    remarks = [f"Measured on {conditions['device']}, with PyTorch {conditions['torch']}."]
    if conditions["smoke"]:
        remarks.append("This is a smoke test of tiny networks, and its figures mean nothing.")
    elif conditions["data"] == "generated" or conditions["weights"] == "random":
        inputs = f"The runs have {conditions['data']} images and {conditions['weights']} weights"
        remarks.append(f"{inputs}, so only their speeds count.")
    if conditions["epochs"]:
        remarks.append(f"The papers' recipes were cut to {conditions['epochs']} epochs.")
    rows = [*(row for own in done.values() for row in own["rows"]), *([name, "not finished"] for name in left)]
    lines = [
        " ".join(remarks),
        "",
        "| what | result |",
        "|---|---|",
        *(f"| {what} | {found} |" for what, found in rows),
    ]
    write_text(path, text := "\n".join(lines) + "\n")
    return text
