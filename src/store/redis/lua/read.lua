-- Returns the row with its value up to the offset ARGV[1], and if there is an ARGV[2] its entries.

local now = clock()
local value, version, expiry, _, _, count = find(true)
if not value then
  return false
end
local entries = {}
for number = 1, ARGV[2] and count or 0 do
  entries[number] = redis.call('HGET', key, number)
  if not entries[number] then
    return { version, '', expiry, now, {} }
  end
end
return { version, value:sub(1, ARGV[1]), expiry, now, entries }
