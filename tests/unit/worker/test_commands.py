import pytest

from rackline.worker.commands import is_launcher_command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["torchrun", "train.py"], True),
        (["/opt/venv/bin/torchrun", "train.py"], True),
        (["python", "-u", "-m", "torch.distributed.run", "train.py"], True),
        (["python", "/opt/venv/bin/accelerate", "launch", "train.py"], True),
        (["python", "/opt/venv/bin/deepspeed", "--num_gpus=2", "train.py"], True),
        (["bash", "-c", "cd /app && accelerate launch train.py"], True),
        (["bash", "-c", "deepspeed train.py"], True),
        (["sh", "-c", ": torchrun; make train"], True),
        (["make", "train"], False),
        (["python"], False),
        (["python", "train.py", "--name", "torchrun"], False),
        (["sh", "-c", "python train.py # no torchrun here"], False),
        (["sh", "-c", "python train.py --deepspeed config.json"], False),
        (["sh", "-c", "python torchrun_demo.py"], False),
    ],
)
def test_is_launcher_command_matches_launcher_names_only(command, expected):
    assert is_launcher_command(command) is expected
