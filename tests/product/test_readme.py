import re
import shlex
import shutil
from pathlib import Path

import ort_attention

README = (Path(__file__).parents[2] / "README.md").read_text()


def test_its_commands_and_code_run(command, exported, tmp_path, monkeypatch, request):
    shutil.copy(exported / "model.onnx", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_ATTENTION_CACHE", str(tmp_path / "cache"))
    request.addfinalizer(ort_attention.disable)
    for line in re.findall(r"^ort-attention (.*)$", README, re.MULTILINE):
        assert command(*shlex.split(line)).status == 0
    names = {}
    for code in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(code, names)
    assert "logits" in [output.name for output in names["session"].get_outputs()]
