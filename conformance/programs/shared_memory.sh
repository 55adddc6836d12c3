# Python's process pools and shared memory work for an ordinary user.
python3 - <<'PYTHON'
import multiprocessing
from multiprocessing import shared_memory

block = shared_memory.SharedMemory(create=True, size=32 << 20)
block.buf[-1] = 7
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1, -2]), block.buf[-1])
block.close()
block.unlink()
PYTHON
