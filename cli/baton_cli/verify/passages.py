"""Ordinary text of several kinds, on which to measure what quantisation costs.

Random tokens would overstate that cost. Changing a passage changes every figure measured on them.
"""

_PROSE = """\
A river carries more than water. Each time it rains in the hills, a little soil is washed into the \
streams, and the streams pass it on to the valley below. Where the current is fast, even gravel \
keeps moving. Where the river slows down, it drops the heaviest grains first and the finest last, \
which is why the banks near its mouth are made of mud rather than stones.

Farmers have known this for thousands of years. A flood could destroy a village in one night, but \
it also left behind a fresh layer of fertile earth, and so people kept returning to the same \
dangerous places. They built walls to hold the water back and dug canals to lead it to their \
fields. The walls had an effect that nobody expected. Because the river could no longer spread \
over the plain, it left its mud on its own bed, which rose a little every year. The walls then had \
to be raised as well, until in some places the boats sailed past above the roofs of the houses.

Today many engineers prefer to give a river more room. They move the walls further apart, and let \
parks and meadows flood in the spring so that the towns downstream stay dry.
"""

_ARITHMETIC = """\
Question: A bakery makes 240 rolls every morning. It sells three quarters of them before noon at \
$2 each, and the rest in the afternoon at half price. How much money does it take in a day?
Answer: Before noon it sells 240 * 3 / 4 = 180 rolls, which bring in 180 * 2 = $360. That leaves \
240 - 180 = 60 rolls. Half price is $1, so they bring in $60. The total is 360 + 60 = $420.

Question: A train travels 150 kilometres in two hours, stops for 30 minutes, and then travels \
another 90 kilometres in an hour and a half. What is its average speed over the whole journey?
Answer: The distance is 150 + 90 = 240 kilometres. The time, including the stop, is 2 + 0.5 + 1.5 \
= 4 hours. So the average speed is 240 / 4 = 60 kilometres per hour.
"""

_CODE = '''\
from collections import Counter
from pathlib import Path


def most_common_words(path, count=10):
    """Return the most frequent words in a text file, with how often each occurs."""
    text = Path(path).read_text(encoding="utf-8").lower()
    words = [word.strip(".,;:!?") for word in text.split()]
    return Counter(word for word in words if word).most_common(count)


def binary_search(items, target):
    """Return the index of target in a sorted list, or -1 if it is not there."""
    low, high = 0, len(items) - 1
    while low <= high:
        middle = (low + high) // 2
        if items[middle] == target:
            return middle
        if items[middle] < target:
            low = middle + 1
        else:
            high = middle - 1
    return -1
'''

PASSAGES = _PROSE, _ARITHMETIC, _CODE
