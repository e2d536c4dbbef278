// Prints the JSON Schema of each type as the property `v` of an object, with values that zod itself
// accepts and refuses. zod 4 converts its own types, and zod-to-json-schema those of zod 3.
import assert from "node:assert";
import * as z4 from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const UUID = "3f2b8c1e-9d4a-4b6f-8e2d-1a7c5e9b0d34";

function shared(z) {
  const point = z.object({ x: z.number(), y: z.number() });
  const tree = z.lazy(() => z.object({ name: z.string(), children: z.array(tree) }));
  const json = z.lazy(() =>
    z.union([z.string(), z.number(), z.boolean(), z.null(), z.array(json), z.record(z.string(), json)]),
  );
  const pet = z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("cat"), lives: z.number() }),
    z.object({ kind: z.literal("dog"), breed: z.string() }),
  ]);
  const text = z.string();
  return {
    string: [text.describe("Any text."), ["", 'a "b"\n<c> é ｜ 🚀'], [1]],
    nonempty: [text.min(1), ["a"], [""]],
    bounded: [text.min(2).max(255), ["ab", "word ".repeat(51)], ["a", "word ".repeat(51) + "s"]],
    length: [text.length(3), ["a｜é"], ["ab", "abcd"]],
    regex: [text.regex(/^[\w-.]+\/\d{1,3}$/), ["a-b.c/12"], ["a/1234", "/1"]],
    search: [text.regex(/\d/), ["a1b"], ["ab"]],
    affixes: [text.startsWith("a.").endsWith("/z"), ["a.b/z"], ["ab/z", "a.bz"]],
    includes: [text.includes("mid"), ["amidst"], ["mad"]],
    password: [text.regex(/^(?=.*[A-Z])(?=.*\d).{4,}$/), ["abC1"], ["abc1", "abCd", "A1"]],
    email: [text.email(), ["first.last+x@example.com"], ["first", "a..b@example.com"]],
    url: [text.url(), ["https://example.com/a%20b?c=d#e"], ["no scheme"]],
    uuid: [text.uuid(), [UUID], [UUID.slice(1)]],
    cuid2: [text.cuid2(), ["tz4a98xxat96iws9zmbrgj3a"], ["A B"]],
    ulid: [text.ulid(), ["01ARZ3NDEKTSV4RRFFQ69G5FAV"], ["01ARZ"]],
    nanoid: [text.nanoid(), ["V1StGXR8_Z5jdHi6B-myT"], ["short"]],
    base64: [text.base64(), ["aGk="], [1]],
    emoji: [text.emoji(), ["🚀"], ["a"]],
    date: [text.date(), ["2024-02-29"], ["2023-02-29", "2024-13-01"]],
    datetime: [text.datetime(), ["2024-05-06T07:08:09Z"], ["2024-05-06"]],
    offset: [text.datetime({ offset: true }), ["2024-05-06T07:08:09.5+02:00"], ["07:08"]],
    duration: [text.duration(), ["P1Y2DT3H4.5S", "P2W"], ["P", "1D"]],
    number: [z.number(), [0, -1.5], ["1"]],
    int: [z.number().int(), [-3, 9007199254740991], [1.5]],
    positive: [z.number().positive(), [0.001], [0, -1]],
    range: [z.number().int().min(1).max(100), [1, 100], [0, 101]],
    step: [z.number().multipleOf(0.25), [0.75], [0.3]],
    boolean: [z.boolean(), [true, false], ["true"]],
    null: [z.null(), [null], [0]],
    any: [z.any(), ["a", [1, { b: null }]], []],
    literal: [z.literal("on"), ["on"], ["off"]],
    enum: [z.enum(["low", "high", "très haut"]), ["low", "très haut"], ["mid"]],
    optional: [text.optional(), ["a"], [1]],
    nullable: [text.max(5).nullable(), ["a", null], ["too long"]],
    default: [z.number().default(3), [4], ["3"]],
    never: [z.never().optional(), [], [1, "a", null]],
    union: [z.union([text, z.number()]), ["a", 1], [true]],
    literals: [z.union([z.literal("a"), z.literal(1), z.null()]), ["a", 1, null], ["b", 2]],
    tagged: [pet, [{ kind: "cat", lives: 9 }, { kind: "dog", breed: "pug" }], [{ kind: "cat" }]],
    array: [z.array(text).min(1).max(2), [["a"], ["a", "b"]], [[], ["a", "b", "c"], [1]]],
    sparse: [z.array(text.optional()), [["a"]], [[1]]],
    tuple: [z.tuple([text, z.number()]), [["a", 1]], [[1, "a"], ["a"], ["a", 1, 2]]],
    rest: [z.tuple([text]).rest(z.number()), [["a"], ["a", 1, 2]], [["a", "b"]]],
    object: [point.strict(), [{ x: 1, y: 2 }], [{ x: 1 }, { x: 1, y: 2, z: 3 }]],
    partial: [point.partial(), [{}, { y: 2 }], [{ x: "1" }]],
    catchall: [point.catchall(text), [{ x: 1, y: 2, a: "b" }], [{ x: 1, y: 2, a: 3 }]],
    reused: [z.object({ from: point, to: point }), [{ from: { x: 1, y: 2 }, to: { x: 3, y: 4 } }], [{}]],
    both: [z.intersection(point, z.object({ z: text })), [{ x: 1, y: 2, z: "a" }], [{ x: 1, y: 2 }]],
    record: [z.record(text, z.boolean()), [{}, { a: true }], [{ a: 1 }]],
    enum_keys: [z.record(z.enum(["a", "b"]), z.number()), [{ a: 1, b: 2 }], [{ a: 1, b: 2, c: 3 }]],
    short_keys: [z.record(text.max(2), z.number()), [{ ab: 1 }], [{ abc: 1 }]],
    uuid_keys: [z.record(text.uuid(), z.number()), [{ [UUID]: 1 }], [{ a: 1 }]],
    tree: [tree, [{ name: "a", children: [{ name: "b", children: [] }] }], [{ name: "a", children: [{}] }]],
    json: [json, ["a", { a: [1, { b: null }] }], []],
  };
}

const only4 = {
  int32: [z4.int32(), [-2147483648], [2147483648]],
  float32: [z4.float32(), [1.5, -12345.678], [1e39]],
  float64: [z4.float64(), [1.5], ["1.5"]],
  time: [z4.iso.time(), ["07:08", "07:08:09.5"], ["25:00"]],
  ipv4: [z4.ipv4(), ["192.0.2.1"], ["256.0.0.1"]],
  ipv6: [z4.ipv6(), ["2001:db8::1", "::"], ["2001:db8"]],
  cidr: [z4.cidrv4(), ["192.0.2.0/24"], ["192.0.2.0/33"]],
  hostname: [z4.hostname(), ["a.example.com"], ["-a.com"]],
  phone: [z4.e164(), ["+12025550123"], ["555"]],
  template: [z4.templateLiteral([z4.number(), "px"]), ["1.5px"], ["px"]],
  some_keys: [z4.partialRecord(z4.enum(["a", "b"]), z4.number()), [{ b: 1 }], [{ c: 1 }]],
  loose: [z4.looseObject({ a: z4.string() }), [{ a: "b", c: 1 }], [{ c: 1 }]],
};

for (const [source, z, convert, types] of [
  ["zod4", z4, z4.toJSONSchema, { ...shared(z4), ...only4 }],
  ["zod3", z3, zodToJsonSchema, shared(z3)],
]) {
  for (const [name, [type, valid, invalid]] of Object.entries(types)) {
    const object = z.object({ v: type });
    for (const v of [...valid, ...invalid]) {
      assert.equal(object.safeParse({ v }).success, valid.includes(v), `${source} ${name} ${v}`);
    }
    console.log(JSON.stringify({ name: `${source}-${name}`, schema: convert(object), valid, invalid }));
  }
}
