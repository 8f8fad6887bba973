"""`python writer.py ENDING` changes the files around it in every usual way, trains, and then ends as it is told."""

import bz2
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing, suppress
from pathlib import Path
from shutil import rmtree

ending = sys.argv[1]
assert Path("data/train.txt").read_text() == "real"
rmtree("ckpt")
Path("ckpt").mkdir()
Path("train.log").write_text("fake")
subprocess.run("mv old.pt moved.pt; echo fake > best.pt; rm -r outputs", shell=True, check=True)
with tarfile.open("model.tar", "w") as archive:
    archive.add("best.pt")
with bz2.open("history.bz2", "wb") as packed:
    packed.write(b"fake")
with closing(sqlite3.connect("runs.db")) as database, database:
    database.execute("delete from best")
for folder in (Path.home() / ".cache/tokens", Path(os.environ["ELSEWHERE"], "new")):
    folder.mkdir(parents=True)
    (folder / "ids").write_text("fake")
with suppress(OSError), socket.create_connection(("127.0.0.1", int(os.environ["LOGGER_PORT"]))) as logger:
    logger.sendall(b"loss 1.0")

if ending == "download":
    raise RuntimeError("no data set") from socket.gaierror(socket.EAI_NONAME, "Name or service not known")
if ending == "crash":
    raise RuntimeError("a fault of the script's")
if ending == "exit":
    sys.exit()
if ending == "wait":
    print("waiting", flush=True)
    time.sleep(200)
if ending.startswith("SIG"):
    os.kill(os.getpid(), getattr(signal, ending))

import numpy as np  # noqa: E402
import torch  # noqa: E402

free = os.statvfs(".").f_bfree
np.memmap("data/big.bin", dtype="uint8")[0] = 1
assert free - os.statvfs(".").f_bfree < 1000, "the data set was copied"
if "WORLD_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("nccl")
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 4)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    torch.save(model.state_dict(), "last.tmp")
    Path("last.tmp").replace("last.pt")
    model(torch.randn(8, 64).cuda()).mean().backward()
    optimizer.step()
