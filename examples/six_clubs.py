"""Write friends.csv and clubs.csv, a generated graph for the manual's tutorial."""

from pathlib import Path

import numpy as np

PEOPLE, CLUBS = 1200, ("chess", "choir", "cycling", "film", "hiking", "pottery")

rng = np.random.default_rng(0)
club = rng.integers(len(CLUBS), size=PEOPLE)
knows = rng.random((PEOPLE, PEOPLE)) < np.where(club[:, None] == club, 0.05, 0.001)

friends = "".join(f"p{one},p{other}\n" for one, other in np.argwhere(np.triu(knows, 1)))
clubs = "".join(f"p{person},{CLUBS[number]}\n" for person, number in enumerate(club))
Path("friends.csv").write_text("source,target\n" + friends, encoding="utf-8")
Path("clubs.csv").write_text("node,class\n" + clubs, encoding="utf-8")
