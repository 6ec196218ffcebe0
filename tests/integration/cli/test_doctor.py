import os

import pytest


@pytest.mark.slow
def test_doctor_works_where_torch_does_not(project):
    (project.path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    result = project.command("doctor", env=os.environ | {"PYTHONPATH": str(project.path)})
    assert result.returncode == 0 and "torch can't be imported (OSError: libcudnn" in result.stdout
