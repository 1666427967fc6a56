"""Q-learning with a replay buffer and a target network, in a slippery corridor.

Usage: python examples/loops/dqn.py [RUN]
"""

import copy
import itertools
import random
import sys
from collections import deque, namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr

Transition = namedtuple("Transition", "place action reward next done")
CELLS = 6


class Corridor:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self):
        self.place = int(self.rng.integers(2))

    def step(self, action):
        move = (1 if action else -1) * (1 if self.rng.random() > 0.1 else -1)
        self.place = max(self.place + move, 0)
        return self.place == CELLS - 1


def learn():
    batch = Transition(*map(torch.tensor, zip(*random.sample(memory, 8), strict=True)))
    with torch.no_grad():
        aim = batch.reward + 0.9 * target(batch.next).amax(1) * ~batch.done
    loss = F.smooth_l1_loss(net(batch.place)[range(8), batch.action], aim)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


folder = sys.argv[1] if len(sys.argv) > 1 else "runs/dqn"
random.seed(0)
torch.manual_seed(0)
env, memory = Corridor(), deque(maxlen=50)
net = nn.Sequential(nn.Embedding(CELLS, 16), nn.ReLU(), nn.Linear(16, 2))
target = copy.deepcopy(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, amsgrad=True)

# An episode is one step here, so the corridor's generator is all of it that has to be saved.
state = {"net": net, "target": target, "optimizer": optimizer, "memory": memory, "rng": env.rng}
loop = sr.Loop(folder, state=state)
for episode in loop.over(range(30)):
    env.reset()
    for moves in itertools.count(1):
        place, explores = env.place, random.random() < 0.8**episode + 0.1
        action = random.randrange(2) if explores else int(net(torch.tensor(place)).argmax())
        done = env.step(action)
        memory.append(Transition(place, action, float(done), env.place, done))
        if len(memory) >= 8:
            loop.log(loss=learn())
        if done or moves == 15:
            break
    if episode % 4 == 0:
        target.load_state_dict(net.state_dict())
        print(f"episode {episode}: {moves} moves")
