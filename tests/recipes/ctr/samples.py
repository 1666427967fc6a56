"""A small table in which a category and a number both tell the label."""

import random


def write_shop(path, rows=400, seed=0, labelled=True):
    draw = random.Random(seed)
    lines = ["id,user_id,city,price" + ",clicked" * labelled]
    for number in range(rows):
        city, price = draw.choice(["Oslo", "Lima", "Pune", ""]), draw.uniform(1, 100)
        chance = 0.05 + 0.45 * (city == "Lima") + 0.45 * (price < 30)
        shown = f"{price:.2f}" if draw.random() < 0.95 else ""
        label = f",{int(draw.random() < chance)}"
        lines.append(f"r{number},{draw.randrange(5000)},{city},{shown}" + label * labelled)
    path.write_text("\n".join(lines) + "\n")
    return path


def write_criteo(path, rows=50, labelled=True):
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            counts = [draw.choice(["", "0", "-1", "17", "4000"]) for _ in range(13)]
            codes = [
                draw.choice(["", "68fd1e64", f"{draw.getrandbits(32):08x}"]) for _ in range(25)
            ]
            label = [str(number % 2)] * labelled
            print(*label, *counts, "25083098", *codes, sep="\t", file=file)
    return path
