import zlib
from pathlib import Path


def checksum(doc, results):
    with Path("answers.txt").open("a") as answers:
        print(doc["question"], results[0], sep=":", file=answers)
    return {"checksum": zlib.crc32(results[0].encode()) % 1000}
