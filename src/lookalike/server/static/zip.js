// Packs several files into one uncompressed ZIP archive, which is how the server takes the files of a series.

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});
const VERSION = 20, NAMES_ARE_UTF8 = 0x800, FIRST_DAY_OF_1980 = 0x21;

function crc32(bytes) {
  let crc = -1;
  for (let index = 0; index < bytes.length; index++) crc = CRC_TABLE[(crc ^ bytes[index]) & 255] ^ (crc >>> 8);
  return ~crc;
}

/** The little-endian bytes of these fields, each of which is its size in bytes and its value. */
const record = (...fields) => Uint8Array.from(fields.flatMap(([size, value]) => [0, 8, 16, 24].slice(0, size).map((shift) => value >>> shift)));

export async function zipped(files) {
  const entries = [], directory = [];
  let offset = 0;
  for (const file of files) {
    const name = new TextEncoder().encode(file.name), crc = crc32(new Uint8Array(await file.arrayBuffer()));
    const shared = [[2, VERSION], [2, NAMES_ARE_UTF8], [2, 0], [2, 0], [2, FIRST_DAY_OF_1980], [4, crc], [4, file.size], [4, file.size], [2, name.length], [2, 0]];
    const header = record([4, 0x04034b50], ...shared);
    entries.push(header, name, file);
    directory.push(record([4, 0x02014b50], [2, VERSION], ...shared, [2, 0], [2, 0], [2, 0], [4, 0], [4, offset]), name);
    offset += header.length + name.length + file.size;
  }
  const size = directory.reduce((sum, part) => sum + part.length, 0);
  const end = record([4, 0x06054b50], [2, 0], [2, 0], [2, files.length], [2, files.length], [4, size], [4, offset], [2, 0]);
  return new File([...entries, ...directory, end], `${files.length} files`);
}
