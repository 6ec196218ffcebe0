"""The data fingerprint of rows that hold Python objects."""

import dataclasses
import datetime
import decimal
import hashlib
import json
from array import array

import numpy as np
import pytest
import torch
from PIL import Image
from support.prompts import build

from rollgrove.data.fingerprint import Fingerprint


class Board:
    def __init__(self, piece):
        self.cells = [[piece, None], [None, None]]
        self.game = self


class LabelledBoard(Board):
    def __repr__(self):
        return "<a board>"


class Square:
    """All squares collide in a set, which then keeps them in the order of their insertion."""

    def __init__(self, number):
        self.number = number

    def __hash__(self):
        return 0

    def __repr__(self):
        return f"Square({self.number})"


@dataclasses.dataclass
class Position:
    pieces: object


def with_middle(values, number):
    values[len(values) // 2] = number
    return values


def local_object(number):
    class Local:
        def __init__(self):
            self.number = number
            self.rule = lambda move: move

    return Local()


OBJECTS = {
    "object": Board,
    "object with a label": LabelledBoard,
    "object in a dataclass": lambda number: Position(Board(number)),
    "local class": local_object,
    "image": lambda number: Image.new("RGB", (4, 4), (number, 0, 0)),
    "set": lambda number: {"a", "b", number},
    "coordinates": lambda number: {(0, 0): number},
    "array": lambda number: with_middle(np.zeros(5000), number),
    "tensor": lambda number: with_middle(torch.zeros(5000), number),
}


def fingerprint(value):
    return build([{"prompt": "a", "state": value}], template=None).dataset.fingerprint


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_counts_by_its_content(name):
    first, equal, other = map(OBJECTS[name], (1, 1, 2))
    assert fingerprint(first) == fingerprint(equal) != fingerprint(other)


@pytest.mark.parametrize("wrap", [frozenset, lambda squares: Position(set(squares))])
def test_the_order_of_a_set_does_not_count(wrap):
    squares = [Square(1), Square(2)]
    forwards = wrap(squares)
    backwards = wrap(squares[::-1])
    assert str(forwards) != str(backwards)
    assert fingerprint(forwards) == fingerprint(backwards)


def test_a_value_with_a_faithful_text_keeps_the_hash_of_the_first_release():
    values = [decimal.Decimal("1.5"), datetime.date(2020, 1, 2), b"...", np.arange(3), np.int64(3), Position({1: 2})]
    row = {"prompt": "a", "state": values}
    dataset = build([row], template=None).dataset
    hashed = array("i", dataset[0].tokens).tobytes() + json.dumps([0, None, row], default=str).encode()
    assert dataset.fingerprint == hashlib.sha256(hashed).hexdigest()


class Room:
    def __init__(self, name):
        self.name = name
        self.doors = set()


class Numbered:
    def __repr__(self):
        return f"Board #{id(self)}"


def hash_of_object(value):
    fingerprint = Fingerprint()
    fingerprint.add(0, [1], None, {"value": value})
    return fingerprint.hexdigest()


def maze(names, doors_per_room):
    rooms = [Room(name) for name in names]
    for index, room in enumerate(rooms):
        room.doors.update(rooms[(index + step + 1) % len(rooms)] for step in range(doors_per_room))
    return rooms[0]


@pytest.mark.parametrize(("size", "doors_per_room"), [(8, 5), (150, 1)])
def test_objects_that_refer_to_each_other(size, doors_per_room):
    names = list(range(size))
    mazes = [maze(names, doors_per_room) for _ in range(5)]  # their sets have other orders, since rooms hash by address
    (same,) = set(map(hash_of_object, mazes))
    assert hash_of_object(maze([*names[:-1], "other"], doors_per_room)) != same


def test_an_object_whose_text_has_its_id():
    first, second = Numbered(), Numbered()
    assert hash_of_object(first) == hash_of_object(second)
