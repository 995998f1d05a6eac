import pytest

from berth import InputError
from berth.model.labels import INSTANCE_TYPE
from berth.nodegroups.prices import read_prices
from tests.support.objects import node, typed

LIST = "apiVersion: kube-berth.io/v1\nkind: PriceList\nitems:\n"
SAME = {
    "list": LIST + "- {name: m5.large, price: 0.096}\n",
    "mapping": "# per hour\nm5.large: 0.096\n",
    "JSON": '{"m5.large": "0.096"}',
    "two columns": "m5.large,0.096",
    "spaces": "m5.large   0.096\n",
    "an exponent": "m5.large,9.6E-02",
    "a spreadsheet": "\ufeffOur prices;;\r\nPrice per hour;vCPUs;Instance type\r\n\r\n0,096 €;2;M5.large\r\n",
    "a row of totals": "type;price\nm5.large;0.096\nGrand Total;1,234\n;Total\n",
    "tabs": "instanceType\thourlyPrice\nm5.large\t$0.096\n",
}
FAULTS = {
    "a,1\nb,free\n": "prices:2: b: price: 'free' is not a price",
    "a,1\nb,-1\n": "prices:2: b: price",
    "a: 1\n\nb: .nan\n": "prices:3",
    "a: 1\n\nb:\n": "prices:3: b: price",
    "a,1\nA,2\n": "prices:2: A: is listed twice",
    "a: 1\na: 2\n": "prices:2",
    "a,0,096\n": "prices:1: expected an instance type and a price",
    "a;1,234\n": "could be 1.234 or 1234",
    "a,$1\nb,€1\n": "prices:2: b: price: the file mixes",
    "type,monthly price\na,70\n": "prices:1: the column 'monthly price' must hold the price per hour",
    "type,price,spot price\na,2,1\n": "prices:1: either of",
    LIST + "- {name: a, price: 1}\n- {name: b, prise: 1}\n": "prices:5",
    LIST.replace("v1", "v2") + "- {name: a, cost: 1}\n": "reads only kube-berth.io/v1",
    "": "lists no price",
}


def read(tmp_path, text):
    (tmp_path / "prices").write_bytes(text.encode())
    return read_prices(str(tmp_path / "prices"))


def of_type(name, labels=None):
    return typed(node("n", labels={INSTANCE_TYPE: name, **(labels or {})}))


@pytest.mark.parametrize("text", SAME.values(), ids=list(SAME))
def test_each_form_gives_the_same_price(tmp_path, text):
    prices = read(tmp_path, text)
    assert (prices.of(of_type("m5.large")), prices.of(of_type("m5.xlarge"))) == (0.096, None)


def test_a_price_for_a_capacity_type_goes_first(tmp_path):
    prices = read(tmp_path, "type,price,capacity type\na,3,\na,1,spot\n")
    labels = {}, {"karpenter.sh/capacity-type": "spot"}, {"eks.amazonaws.com/capacityType": "SPOT"}
    assert [prices.of(of_type("a", each)) for each in labels] == [3, 1, 1]


@pytest.mark.parametrize(("text", "message"), FAULTS.items())
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError) as raised:
        read(tmp_path, text)
    assert message in str(raised.value)
