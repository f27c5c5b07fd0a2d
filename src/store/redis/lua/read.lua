-- Returns the row with its value up to the offset ARGV[2], and if there is an ARGV[3] its entries.

local time, entries = call('TIME'), {}
for number = 1, ARGV[3] and count or 0 do
  entries[number] = call('HGET', key, number)
  if not entries[number] then
    return { version, '', expiry, time, {} }
  end
end
return value and { version, value:sub(1, ARGV[2]), expiry, time, entries }
