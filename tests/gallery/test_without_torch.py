import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_numpy_backend_searches_predicts_and_explains_without_torch(tmp_path):
    script = Path(__file__).with_name("without_torch.py")
    process = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)

    assert not found["imported_torch"]
    assert found["labels"] == ["red"] * 5 and found["predicted"] == "red"
    assert found["calls_with_positions"] == 0, "Only explanations need the positions."
    assert found["sums"] == pytest.approx([found["similarity"]] * 4, abs=1e-5)
    assert found["case_sums"] == pytest.approx([found["case_similarity"]] * 3, abs=1e-5)
    assert found["map_shapes"] == [[2, 4, 4], [3, 2, 4, 4]]
